def after_halt(job, incident, observer):
    return ""

"""Follows a fault from its detection to its report. Throughout, it is one value, an `Incident`.

Read it in this order:

    incidents   that value, and its folder
    detection   makes one from the checks of an update
    recovery    records it; goes on, rolls back or halts; and has it explained in due course
    explain     finds its cause, by `replays` of the whole update or of `env_steps`
    repro       writes a script that shows the fault
"""

"""Where rows, incidents and warnings go. See `base.Sink`."""

"""Recording ATen calls, grad modes, Functions and hooks: what every front end shares."""

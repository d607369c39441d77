"""Starting and ending a job: launchers, backends, `init` and `wrap`, and the exit hooks."""

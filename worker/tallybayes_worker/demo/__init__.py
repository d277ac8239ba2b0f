"""Things to watch: the `demo` command's run, and the traffic for the dashboard."""

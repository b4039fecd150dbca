"""Acting on sessions without attaching to them: for web pages, scripts and the command line."""

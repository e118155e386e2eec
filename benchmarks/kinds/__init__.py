"""The autopilot on kinds of task other than the built-in ones, judged by a measure of their own."""

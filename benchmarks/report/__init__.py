"""The report and `status` on large studies, and the sample report in the docs."""

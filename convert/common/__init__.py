"""Arguments, patterns, reports and settings files, which every other folder uses."""

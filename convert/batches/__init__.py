"""`batch`: many conversions, in other processes, with a record that lets the next run resume."""

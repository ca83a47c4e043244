"""Other libraries' interfaces over weightcast, for programs that want to change only an import."""

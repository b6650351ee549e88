"""What is kept on disk: arrays, designs with their runs, run folders and results."""

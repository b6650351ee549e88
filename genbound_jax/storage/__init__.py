"""What is kept on disk: arrays, designs with their runs, and run folders."""

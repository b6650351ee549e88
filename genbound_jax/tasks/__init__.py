"""What the commands do: the built-in tasks, running them into a folder, and measuring stored outputs."""

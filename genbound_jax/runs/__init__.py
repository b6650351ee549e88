"""What a folder of runs holds, and whether its runs may be used. Nothing here touches a file."""

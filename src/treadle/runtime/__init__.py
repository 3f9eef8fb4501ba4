"""What any part may need of the machine: devices, threads, processes, files and the hub. Nothing here knows of RL."""

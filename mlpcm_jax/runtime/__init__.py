"""What a process runs on and needs: devices, hosts, storage, caches, settings and the terminal."""

"""The step on a CPU: loops over vectors (`passes`), threads that walk the latents (`walk`), and `launch`."""

"""diffusers pipelines: guiding their calls (`guide`), and learning a schedule for them (`training`)."""

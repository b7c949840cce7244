"""Running a model's steps on a device."""

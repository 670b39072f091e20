"""This host, through NVML and sysfs."""

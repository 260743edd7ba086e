"""`gpuconform track`: one request on several releases."""

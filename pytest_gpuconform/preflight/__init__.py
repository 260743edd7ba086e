"""`gpuconform preflight`: will this command start here, and if not, which one will?"""

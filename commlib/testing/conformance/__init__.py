"""What every backend must pass. It needs only NumPy and pytest.

pytest --pyargs commlib.testing.conformance --commlib-backend NAME
"""

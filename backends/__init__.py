"""commlib's own backends. commlib finds them through entry points, as it finds a vendor's."""

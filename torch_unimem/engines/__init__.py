"""The engines that compute on unimem bytes: which exist, which is used, and lending to them."""

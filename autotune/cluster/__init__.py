"""The machines that runs use: what they offer, and starting or joining Ray on them."""

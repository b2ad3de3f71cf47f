"""scope="operators": checks of single operators, sampled from the live step, for models too large to replay."""

"""E2B's templates. Each tag of one is a named image, which `client.build` makes from E2B's steps."""

"""A module that runs on engines: the `dispatcher` serves its calls, and the `learner` builds for them."""

"""Training on environments that run on the host: acting, evaluating, and where the time goes."""

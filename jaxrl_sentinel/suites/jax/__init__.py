"""Environments written to the `js.Env` protocol, with no library behind them."""

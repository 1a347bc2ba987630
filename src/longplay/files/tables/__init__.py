"""Tables of one impression a row, as the events of the contract. So a backtest and a publish see the same bytes."""

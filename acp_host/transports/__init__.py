"""How clients reach a host."""

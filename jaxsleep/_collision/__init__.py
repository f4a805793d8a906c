"""From bodies to pairs with manifolds."""

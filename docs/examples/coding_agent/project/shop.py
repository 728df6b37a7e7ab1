"""The page of a shop's basket."""

from tinyhtml import tag

BASKET = [("tea", 3, 2), ("cake", 4, 1)]  # name, price and quantity


def total(basket):
    return sum(price for _, price, quantity in basket)


def page():
    return tag("h1", f"Total: {total(BASKET)}")

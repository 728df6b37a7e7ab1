import unittest

import shop


class TotalTest(unittest.TestCase):
    def test_an_empty_basket_is_free(self):
        self.assertEqual(shop.total([]), 0)

    def test_quantities_count(self):
        self.assertEqual(shop.total([("tea", 3, 2)]), 6)

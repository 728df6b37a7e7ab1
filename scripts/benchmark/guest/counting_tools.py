import counting

from cavetrio import tool

word_count = tool(counting.word_count)

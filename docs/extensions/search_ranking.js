// Orders the results of Sphinx's search. PROMINENCE comes from search_ranking.py.

// How much a page is about any form of a word. A page that has it only in code, or in part, gets a little.
// All stemming happens here, because the stemmers of Python and JavaScript differ, as on "interval".
function prominence(page, word) {
  const stemmer = new Stemmer();
  const stem = stemmer.stemWord(word);
  return Object.entries(PROMINENCE[page] ?? {})
    .filter(([other]) => other.startsWith(stem.slice(0, 2)) && stemmer.stemWord(other) === stem)
    .reduce((sum, [, weight]) => sum + weight, 0.001);
}

Scorer.score = ([page, title, anchor, description, score, file, kind]) => {
  const query = new URLSearchParams(window.location.search).get("q").toLowerCase();
  const words = splitQuery(query).filter((word) => !stopwords.has(word));
  if (kind === "object") {
    const isNamed = title.toLowerCase().split(".").at(-1) === words.at(-1);
    return isNamed ? Number.MAX_VALUE : 0;
  }
  return words.reduce((product, word) => product * prominence(page, word), 1);
};

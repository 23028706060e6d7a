/** One of the statements in a query's text. */
export interface Statement {
  readonly text: string;
  /** Its tokens in lower case, a space between each two, with no comments or commas, and `'` for any string. */
  readonly outline: string;
}

const TOKEN = new RegExp(
  [
    /(?<blank>[ \t\n\r\f\v,]+|--[^\n\r]*)/,
    /(?<comment>\/\*)/,
    // A string goes on after a line break, and keeps its escapes.
    /(?<string>e'[^'\\]*(?:(?:\\.|''|'[ \t]*[\n\r]\s*')[^'\\]*)*'?|'[^']*'?)/,
    /(?<dollars>\$(?:[a-z_\x80-\uffff][\w\x80-\uffff]*)?\$)/,
    /"[^"]*"?|[a-z_\x80-\uffff][\w$\x80-\uffff]*|./,
  ]
    .map(({ source }) => source)
    .join("|"),
  "isy",
);

const ROUTINE = /^create (or replace )?(function|procedure) /;

/** Comments nest. One that never closes gives undefined. */
function endOfComment(text: string, from: number): number | undefined {
  const mark = /\/\*|\*\//g;
  mark.lastIndex = from;
  for (let depth = 1; depth > 0; ) {
    const found = mark.exec(text);
    if (!found) return undefined;
    depth += found[0] === "/*" ? 1 : -1;
  }
  return mark.lastIndex;
}

function* tokensOf(text: string): Generator<[token: string, end: number]> {
  for (let at = 0; at < text.length; ) {
    TOKEN.lastIndex = at;
    const { 0: token, groups = {} } = TOKEN.exec(text) as RegExpExecArray;
    at += token.length;
    if (groups.comment) {
      const end = endOfComment(text, at);
      at = end ?? text.length;
      if (end === undefined) yield [token, at];
    } else if (groups.dollars) {
      const close = text.indexOf(token, at);
      at = close < 0 ? text.length : close + token.length;
      yield ["'", at];
    } else if (!groups.blank) yield [groups.string ? "'" : token.toLowerCase(), at];
  }
}

/** Splits where PostgreSQL does, and leaves out empty statements as it does. */
export function splitStatements(text: string): Statement[] {
  const statements: Statement[] = [];
  let tokens: string[] = [];
  let [start, parentheses, inBody] = [0, 0, false];
  const close = (end: number): void => {
    if (tokens.length > 0) statements.push({ text: text.slice(start, end), outline: tokens.join(" ") });
    [tokens, start] = [[], end + 1];
  };
  for (const [token, end] of tokensOf(text)) {
    const last = tokens.at(-1);
    if (token === "(") parentheses++;
    else if (token === ")") parentheses--;
    // A routine's BEGIN ATOMIC holds statements of its own. The END of a CASE never stands where one would start.
    else if (token === "atomic" && last === "begin") inBody ||= parentheses === 0 && ROUTINE.test(tokens.join(" "));
    else if (token === "end" && (last === ";" || (last === "atomic" && tokens.at(-2) === "begin"))) inBody = false;
    if (token === ";" && parentheses === 0 && !inBody) close(end - 1);
    else tokens.push(token);
  }
  close(text.length);
  return statements;
}

const utf8 = new TextDecoder("utf-8", { fatal: true });

/** An escape, a quote, or a number that is long enough to matter: the shortest is like 1e999. */
const TOKENS = /\\.|"|-?\d[\d.eE+-]{4,}/g;
/** Well short of where the stack runs out. */
const MAX_DEPTH = 500;

/** Without its byte order mark. Throws if it is not UTF-8. */
export function readText(body: string | Uint8Array): string {
  if (typeof body !== "string") return utf8.decode(body);
  return body.charCodeAt(0) === 0xfeff ? body.slice(1) : body;
}

/** `JSON.parse`, except that a whole number which would lose digits comes as a string of them. */
export function readJson(body: string | Uint8Array): unknown {
  const text = readText(body);
  const value: unknown = JSON.parse(text);
  if (!mayBeRounded(value, MAX_DEPTH)) return value;
  // Node 20 does not show a reviver the source, so such numbers are quoted and the text is parsed again.
  let inString = false;
  const quoted = text.replace(TOKENS, (token) => {
    if (token === '"') inString = !inString;
    const digits = inString ? undefined : digitsIfRounded(token);
    return digits === undefined ? token : `"${digits}"`;
  });
  return quoted === text ? value : JSON.parse(quoted);
}

/** Every event passes here, and a walk of its values costs less than a search of its text. */
function mayBeRounded(value: unknown, depth: number): boolean {
  if (typeof value === "number") return Math.abs(value) > Number.MAX_SAFE_INTEGER;
  if (typeof value !== "object" || value === null) return false;
  if (depth === 0) return true;
  if (Array.isArray(value)) return value.some((item) => mayBeRounded(item, depth - 1));
  for (const name in value) if (mayBeRounded((value as Record<string, unknown>)[name], depth - 1)) return true;
  return false;
}

/** A number that JavaScript prints back as it was written stays one, and so does all that `JSON.stringify` wrote. */
function digitsIfRounded(token: string): string | undefined {
  const number = Number(token);
  if (!(Math.abs(number) > Number.MAX_SAFE_INTEGER) || String(number) === token) return undefined;
  // An exponent past the largest number could stand for any amount of zeros, so it is not spelt out.
  if (!Number.isFinite(number) || !/[.eE]/.test(token)) return token;
  const digits = digitsOf(token);
  return digits === digitsOf(String(number)) ? undefined : digits;
}

/** Undefined if the number is not whole. */
function digitsOf(token: string): string | undefined {
  const [, sign, whole = "", fraction = "", exponent = 0] = /^(-?)(\d+)\.?(\d*)(?:e(.+))?$/i.exec(token) ?? [];
  const point = whole.length + Number(exponent);
  const digits = (whole + fraction).padEnd(point, "0");
  return /[1-9]/.test(digits.slice(point)) ? undefined : sign + digits.slice(0, point).replace(/^0+/, "");
}

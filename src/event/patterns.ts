/** Finds the most specific pattern for a type: the exact one, else the longest prefix. */
export class PatternMap<T> {
  readonly #exact = new Map<string, T>();
  readonly #byPrefix: { prefix: string; value: T }[] = [];

  set(pattern: string, value: T): void {
    if (!pattern.endsWith("*")) {
      this.#exact.set(pattern, value);
      return;
    }
    this.#byPrefix.push({ prefix: pattern.slice(0, -1), value });
    this.#byPrefix.sort((a, b) => b.prefix.length - a.prefix.length);
  }

  match(type: string): T | undefined {
    const exact = this.#exact.get(type);
    if (exact !== undefined) return exact;
    for (const { prefix, value } of this.#byPrefix) if (type.startsWith(prefix)) return value;
    return undefined;
  }
}

/** Given a pattern in place of a type, the test tells whether `patterns` cover all that it matches. */
export function matcherOf(patterns: Iterable<string>): (type: string) => boolean {
  const map = new PatternMap<true>();
  for (const pattern of patterns) map.set(pattern, true);
  return (type) => map.match(type) === true;
}

/** Leaves out each pattern that another covers. */
export function outermost(patterns: Iterable<string>): string[] {
  const all = [...new Set(patterns)];
  const wildcards = all.filter((pattern) => pattern.endsWith("*"));
  return all.filter((pattern) => !wildcards.some((wide) => wide !== pattern && pattern.startsWith(wide.slice(0, -1))));
}

import { outermost } from "../../../event/patterns.ts";
import type { Interest } from "../../../port/driver.ts";

/** A broker tries each pattern on each entry, so a long list would cost it more than it saves. */
const MOST_PATTERNS = 32;

function wordsOf(pattern: string): string[] {
  return pattern.split(/(?<=[.:])/);
}

/** Covers the bindings, and more if they are many. Undefined if that is every type. */
export function interestOf(group: string, bindings: Iterable<string>): Interest | undefined {
  let patterns = outermost(bindings);
  while (patterns.length > MOST_PATTERNS) patterns = widened(patterns);
  return patterns.includes("*") ? undefined : { group, patterns };
}

/** Puts one wildcard in the place of the patterns that share the longest prefix. */
function widened(patterns: readonly string[]): string[] {
  const seen = new Set<string>();
  let longest: string[] = [];
  for (const words of patterns.map(wordsOf)) {
    for (let count = longest.length + 1; count < words.length; count++) {
      const prefix = words.slice(0, count);
      if (seen.has(prefix.join(""))) longest = prefix;
      seen.add(prefix.join(""));
    }
  }
  return outermost([...patterns, `${longest.join("")}*`]);
}

/**
 * A group or namespace as one word of `a-z`, `0-9`, `-` and `_`, which any broker and file system tells apart from
 * every other. Any other character becomes `_` and its two hexadecimal digits.
 */
export function escapeName(name: string): string {
  return name.replace(/[^a-z0-9-]/g, (character) => `_${character.charCodeAt(0).toString(16)}`);
}

export function unescapeName(word: string): string {
  return word.replace(/_([0-9a-f]{2})/g, (_, hex: string) => String.fromCharCode(Number.parseInt(hex, 16)));
}

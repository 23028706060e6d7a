/** One UTF-16 unit, as JSON escapes it. */
export function escapeUnit(unit: string): string {
  return `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

/** JSON text with every character outside printable ASCII escaped. */
export function toAscii(json: string): string {
  return json.replace(/[^ -~]/g, escapeUnit);
}

/** At least one piece, even of no text. */
export function piecesOf(text: string, size: number): string[] {
  const length = Math.max(1, Math.ceil(text.length / size));
  return Array.from({ length }, (_, index) => text.slice(index * size, (index + 1) * size));
}

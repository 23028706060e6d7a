import type { OutboxEntry } from "../../../port/store.ts";

/** JSON in PostgreSQL cannot hold U+0000, so users' text goes in this form. */
export function base64(text: string | undefined): string | undefined {
  return text === undefined ? undefined : Buffer.from(text).toString("base64");
}

/** The argument of `outbox_add`. */
export function entriesAsJson(entries: readonly OutboxEntry[]): object[] {
  return entries.flatMap(({ targets, row }) => {
    const encoded = { ...row, key: base64(row.key), body: base64(row.body) };
    return targets.map((target) => ({ ...encoded, target }));
  });
}

import { expect, it } from "vitest";
import { range } from "../../src/testing/conformance/rig.ts";
import { Watermark } from "../../src/transports/rabbitmq/dead-letters/letter-ids.ts";

const idOf = (writer: number, stamp: number) => `${stamp.toString(36)}-${String(writer).padStart(12, "w")}`;

it("keeps a watermark short for any number of writers, and covers each letter that it saw", () => {
  const seen = range(1000).map((n) => idOf(n, 10 * ((n * 7) % 1000)));
  const written = new Watermark();
  for (const id of seen) written.add(id);
  expect(String(written).length).toBeLessThan(1000);
  const mark = Watermark.parse(String(written));
  expect(seen.filter((id) => !mark.covers(id))).toEqual([]);
  // Writer 142 stopped at 9940, and others went on to 9990.
  expect([idOf(142, 9941), idOf(2000, 9900)].filter((id) => mark.covers(id))).toEqual([]);
});

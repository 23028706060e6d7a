import { expect, it } from "vitest";
import { partitionOf } from "../../src/event/partition.ts";
import { escapeName } from "../../src/kit/names.ts";
import { read, rowsUnder } from "./pages.ts";

it("lists exactly the error codes that exist", () => {
  const codes = read("src/errors.ts").match(/(?<=^ {2}\| ")[A-Z_]+(?=")/gm) ?? [];
  const listed = read("docs/errors.md").match(/(?<=^\| `)[A-Z_]+(?=`)/gm) ?? [];
  expect(codes).toContain("INVALID_OPTION");
  expect(listed.sort()).toEqual(codes.sort());
});

it("gives true examples of the partition hash", () => {
  for (const [key = "", crc, partition] of rowsUnder("docs/wire-format.md", "The partition")) {
    expect([partitionOf(key, 2 ** 32), partitionOf(key, 16)]).toEqual([Number(crc), Number(partition)]);
  }
});

it("gives true examples of escaped names", () => {
  for (const [name = "", word] of rowsUnder("docs/wire-format.md", "Names")) expect(escapeName(name)).toBe(word);
});

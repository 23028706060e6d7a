import { fileURLToPath } from "node:url";
import { Parser } from "@asyncapi/parser";
import { expect, it } from "vitest";
import { z } from "zod";
import { asyncApi } from "../../src/asyncapi/index.ts";
import { createBus, defineEvent, memory } from "../../src/index.ts";
import { Run } from "../cli/run.ts";

const noop = () => {};
const Updated = defineEvent("ticket.updated", {
  schema: z.object({ id: z.string(), price: z.number().min(0), at: z.coerce.date(), version: z.int() }),
  key: ({ id }) => id,
  version: ({ version }) => version,
});

async function parse(document: object) {
  const parsed = await new Parser().parse(JSON.stringify(document));
  expect(parsed.diagnostics.filter(({ severity }) => severity <= 1).map(({ message }) => message)).toEqual([]);
  return parsed.document as NonNullable<typeof parsed.document>;
}

it("describes events, and which group receives which, with the schemas of their data", async () => {
  const bus = createBus({ transport: memory(), service: "orders" });
  bus.group("orders").on(Updated, noop).on("user:*", noop, { bind: false });
  bus.group("audit", { broadcast: true }).onBatch("*", noop);
  const document = await parse(asyncApi({ bus, other: 7, Plain: defineEvent("plain") }, { version: "2.0.0" }));

  expect([document.info().title(), document.info().version()]).toEqual(["orders", "2.0.0"]);
  expect(document.channels().map((channel) => channel.address())).toEqual(["ticket.updated", "plain", "user:*", "*"]);
  expect(
    document.operations().map((each) => [each.tags()[0]?.name(), each.action(), each.channels()[0]?.address()]),
  ).toEqual([
    ["orders", "receive", "ticket.updated"],
    ["orders", "receive", "user:*"],
    ["audit", "receive", "*"],
  ]);
  const payload = document.channels()[0]?.messages()[0]?.payload()?.json();
  expect(payload).toMatchObject({
    required: expect.arrayContaining(["partitionkey"]),
    properties: {
      type: { const: "ticket.updated" },
      data: { properties: { price: { type: "number", minimum: 0 }, at: { type: "string", format: "date-time" } } },
    },
  });
});

it("keeps the references of recursive and shared schemas", async () => {
  const node = z.object({
    name: z.string(),
    get default() {
      return z.array(node);
    },
  });
  const events = [
    defineEvent("tree", { schema: node }),
    defineEvent("forest", { schema: z.object({ a: node, b: node }) }),
  ];
  const document = asyncApi(events);
  expect(document.components.schemas.tree).toMatchObject({
    properties: { default: { items: { $ref: "#/components/schemas/tree" } } },
  });
  expect(JSON.stringify(document.components.schemas.forest)).toContain("#/components/schemas/forest/definitions/");
  await parse(document);
});

it("allows any data where a schema library gives no JSON Schema, and keeps similar names apart", async () => {
  const standard = { version: 1 as const, vendor: "other", validate: (value: unknown) => ({ value }) };
  const refusing = { ...standard, jsonSchema: { input: () => JSON.parse("") } };
  const document = asyncApi({
    default: {
      events: [
        defineEvent("a:b", { schema: { "~standard": standard } }),
        defineEvent("a_003ab", { schema: { "~standard": refusing } }),
      ],
    },
  });
  expect(document.components.schemas).toEqual({});
  expect((await parse(document)).channels().map((channel) => channel.address())).toEqual(["a:b", "a_003ab"]);
});

it("describes a group alone, and an external source without the envelope", async () => {
  const group = createBus({ transport: memory() }).group("legacy", { external: "shop.orders.>" }).on(Updated, noop);
  const [operation] = (await parse(asyncApi({ group }))).operations();
  expect(operation?.channels()[0]?.address()).toBe("shop.orders.>");
  expect(operation?.messages()[0]?.payload()?.json()).toMatchObject({ properties: { price: { type: "number" } } });
});

it("refuses a module with nothing to describe", () => {
  expect(() => asyncApi({ config: { type: "postgres" } })).toThrow(/nothing to describe/);
});

it("prints only the document from the command, and ends though the module would not", async () => {
  const module = fileURLToPath(new URL("fixtures/service.mjs", import.meta.url));
  const { code, stdout, stderr } = await new Run(["asyncapi", module, "--api-version", "3.1.0"]).finish();
  expect([code, stderr]).toEqual([0, "listening\n"]);
  expect((await parse(JSON.parse(stdout))).info().json()).toEqual({ title: "billing", version: "3.1.0" });
  expect(await new Run(["asyncapi", "missing.js"]).finish()).toMatchObject({ code: 3, stdout: "" });
});

it("describes the newest revision of a type, and names it in the envelope", async () => {
  const Next = defineEvent(Updated.type, { schema: z.object({ cents: z.int() }), revision: 2 });
  for (const events of [
    [Updated, Next],
    [Next, Updated],
  ]) {
    expect((await parse(asyncApi(events))).channels()[0]?.messages()[0]?.payload()?.json()).toMatchObject({
      required: expect.arrayContaining(["datarevision"]),
      properties: { datarevision: { const: "2" }, data: { required: ["cents"] } },
    });
  }
});

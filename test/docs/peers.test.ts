import { readFileSync } from "node:fs";
import { expect, it } from "vitest";

const read = (path: string) => readFileSync(new URL(`../../${path}`, import.meta.url), "utf8");
const { peerDependencies } = JSON.parse(read("package.json"));

it.each([
  ["@nats-io/transport-node", "nats"],
  ["@nats-io/jetstream", "nats"],
  ["amqplib", "rabbitmq"],
  ["pg", "postgres"],
  ["better-sqlite3", "sqlite"],
])("every instruction to install %s gives its peer range", (name, page) => {
  for (const path of ["README.md", `docs/${page}.md`, "src/url.ts"]) {
    expect(read(path), path).toContain(`${name}@${peerDependencies[name]}`);
  }
});

import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { until } from "../../src/testing/conformance/rig.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { freePort } from "../support/programs.ts";
import { describeWith } from "../support/requires.ts";
import { expectDemoPasses, expectNamespaceGone, startDemo } from "./run-demo.ts";

describe("the demo", () => {
  it("runs on memory with no repeat, and prints plain text to a pipe", async () => {
    const { code, output } = await startDemo().ended;
    expect(code, output).toBe(0);
    expect(output).toMatch(/orders-\d stops gracefully at \d{3}\/1200/);
    expect(output).toMatch(/ticket-7 is parked in orders, with 1 behind.*replayed 1 letter/s);
    expect(output).toMatch(/orders: 1200\/1200 saved, 0 repeated, [1-9]\d* failed/);
    expect(output).toMatch(/audit: 1200\/1200 saved, 0 repeated, [1-9]\d* failed/);
    expect(output).toMatch(/^[ -~\n]+$/);
  });

  it.each([
    [["--url", "localhost"], "has no scheme"],
    [["--url", ""], "is missing"],
    [["--uri", "memory://"], "Unknown option"],
  ])("refuses %j", async (args, message) => {
    const { code, output } = await startDemo(...args).ended;
    expect(code).toBe(1);
    expect(output).toContain(message);
  });

  it("names an address where no broker is, without its password", async () => {
    const address = `127.0.0.1:${await freePort()}`;
    const { code, output } = await startDemo("--url", `nats://demo:hunter2@${address}`).ended;
    expect(code).toBe(1);
    expect(output).toContain(`Could not connect to NATS at ${address}`);
    expect(output).not.toContain("hunter2");
  });
});

describeWith("nats-server", natsServerPath, "the demo on NATS", () => {
  let server: NatsServer;
  beforeAll(async () => {
    server = await NatsServer.launch();
  });
  afterAll(() => server.dispose());

  it("keeps every ticket in order through a SIGKILL", () => expectDemoPasses(server.url));

  it("ends its copies and deletes its namespace when it is interrupted", async () => {
    const demo = startDemo("--url", server.url);
    await until(() => demo.output().includes("Published"), demo.output);
    demo.child.kill("SIGINT");
    const { code, output } = await demo.ended;
    expect(code).toBe(1);
    expect(output).toContain("Stopped by SIGINT");
    await expectNamespaceGone(server.url, output);
  });

  it("leaves no copy behind when it is killed", async () => {
    const demo = startDemo("--url", server.url);
    await until(() => demo.output().includes("Published"), demo.output);
    demo.child.kill("SIGKILL");
    expect((await demo.ended).code).toBeNull();
  });
});

import { mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { type BusEvent, defineEvent, type GroupOptions, PermanentError } from "../../src/index.ts";
import { routeOf } from "../../src/port/driver.ts";
import { Keyed, keysNamed, publishSteps, Rig, range, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { Names } from "../../src/transports/nats/storage/names.ts";
import { withClient } from "../support/nats-broker.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { freePort } from "../support/programs.ts";
import { describeWith } from "../support/requires.ts";
import { commandOn, jsonLines, Run } from "./run.ts";

const NASTY = "\u001b]0;title\u0007\u009b2J\u202eevil\r\nforged\u007f";
const UNSAFE = /[^\P{Cc}\n]|\p{Bidi_Control}/u;

describe.concurrent("with no broker", () => {
  const run = (...args: string[]) => new Run(args).finish();

  it("prints its help and its version", async () => {
    expect(await run("--help")).toMatchObject({ code: 0, stdout: expect.stringMatching(/delete-group.*Exit codes/s) });
    expect(await run("--version")).toMatchObject({ code: 0, stdout: expect.stringMatching(/^\d+\.\d+\.\d+/) });
    expect(await run()).toMatchObject({ code: 2, stdout: "", stderr: expect.stringContaining("Usage: lanebus") });
  });

  it.each([
    [["grups"], "Did you mean groups?"],
    [["groups"], "--url or LANEBUS_URL"],
    [["groups", "--url", "localhost:1"], "URL has no scheme"],
    [["dead", "replay", "g"], "Choose the letters"],
    [["dead", "drop", "g", "1", "--all"], "not both"],
    [["dead", "list", "g", "--limit", "1e3"], "whole number"],
    [["publish", "a b", "1"], "not a valid event type"],
    [["publish", "a", "{id:1}"], "not JSON"],
    [["publish", "a", "events.jsonl"], "write --file events.jsonl"],
    [["refused", "drop"], "either their ids or --all"],
    [["publish", "a", "--file", "no-such-file"], "Could not read no-such-file"],
    [["reset", "g"], "--from <point>"],
    [["reset", "g", "--from", "2026-03-01T12:00"], "a time with its zone"],
    [["reset", "g", "--from", "2026-02-30"], "--from takes"],
    [[NASTY], "unknown command"],
    [["groups", "--uri=nats://me:secret@host?password=secret"], "'--uri=nats://me:***@host?password=***'"],
  ])("refuses bad usage %# with exit code 2", async (args, message) => {
    const { code, stdout, stderr } = await run(...args);
    expect([code, stdout, stderr]).toEqual([2, "", expect.stringContaining(message)]);
    expect(stderr).not.toMatch(UNSAFE);
  });

  it.each(["nats", "amqp", "postgres", "redis"])(
    "exits with 4 if %s is not there, and hides the password",
    async (scheme) => {
      const url = `${scheme}://me:secret@127.0.0.1:${await freePort()}`;
      const { code, stderr } = await run("publish", "a", "1", "--url", url, "--json");
      expect([code, JSON.parse(stderr).error.code]).toEqual([4, "UNAVAILABLE"]);
      expect(stderr).not.toContain("secret");
    },
  );
});

describeWith("nats-server", natsServerPath, "the command", () => {
  let folder: string;
  let server: NatsServer;
  beforeAll(async () => {
    folder = mkdtempSync(join(tmpdir(), "lanebus-cli-"));
    server = await NatsServer.launch();
  });
  afterAll(async () => {
    rmSync(folder, { recursive: true });
    await server.dispose();
  });

  /** Group "g" hears everything. It records what it gets, or fails on it with `error`. */
  async function scene(error?: string, options: GroupOptions = {}) {
    const rig = new Rig(nats(server.url));
    const seen: BusEvent[] = [];
    const hooks = { onAck: (event: BusEvent) => seen.push(event) };
    const service = await rig.instance(
      (bus) => bus.group("g", { ...options, hooks }).on("*", () => error && Promise.reject(new PermanentError(error))),
      { partitions: 2 },
    );
    const untilDead = (count: number) => until(async () => (await statsOf(service, "g")).dead === count);
    const stored = () =>
      withClient(server.url, async (jsm) => (await jsm.streams.info(`LANEBUS_EVENTS_${rig.namespace}`)).state);
    return Object.assign(rig, { seen, service, untilDead, stored }, commandOn(server.url, rig.namespace));
  }

  it.concurrent("publishes one event with all that its options say", async () => {
    await using s = await scene();
    const options = ["--key", "t1", "--id", "e1", "--metadata", '{"by":"ops"}', "--version-field", "a.v", "--to", "g"];
    const { stdout } = await s.run(
      "publish",
      "t.x",
      '{"a":{"v":3}}',
      ...options,
      "--ttl",
      "600000",
      "--revision",
      "2",
      "--json",
    );
    expect(stdout).toBe('{"published":1,"id":"e1"}\n');
    await until(() => s.seen.length === 1);
    expect(s.seen).toMatchObject([
      { id: "e1", type: "t.x", key: "t1", version: 3, data: { a: { v: 3 } }, metadata: { by: "ops" }, ttl: 600_000 },
    ]);
    expect(s.seen[0]?.revision).toBe(2);
    expect((await s.run("publish", "t.x", "1", "--to", "nobody", "--dry-run")).code).toBe(3);
  });

  it.concurrent("says what a reset would repeat, and makes it only when told to", async () => {
    await using s = await scene();
    await publishSteps(s.service, ["a"], 3);
    await until(async () => (await statsOf(s.service, "g")).backlog === 0);
    const [asked, tried] = await Promise.all([
      s.run("reset", "g", "--from", "beginning"),
      s.run("reset", "g", "--from", "2020-01-01 01:00:00+01", "--dry-run", "--json"),
    ]);
    expect([asked.code, asked.stderr]).toEqual([2, expect.stringMatching(/3 events to repeat and 0 unh.*add --yes/)]);
    expect(JSON.parse(tried.stdout)).toMatchObject({ reset: false, from: "2020-01-01T00:00:00.000Z", repeat: 3 });
    expect(s.seen.length).toBe(3);
    expect(await s.run("reset", "g", "--from", "1h", "--yes")).toMatchObject({ code: 0, stderr: "" });
    await until(() => s.seen.length === 6);
  });

  it.concurrent("reads a file with a BOM, CRLF, blank lines, long lines and no last line break", async () => {
    await using s = await scene();
    const data = [
      { a: "é😀\u2028" },
      "é".repeat(100_000),
      null,
      { id: "12345678901234567890", n: 0.12345678901234566 },
    ];
    const file = join(folder, "windows.jsonl");
    writeFileSync(file, `\ufeff${data.map((each) => JSON.stringify(each)).join("\r\n\r\n \t\r\n")}`);
    expect((await s.run("publish", "a", "--file", file, "--dry-run")).stdout).toBe(
      "Checked 4 events; published none.\n",
    );
    expect((await s.stored()).messages).toBe(0);
    expect((await s.run("publish", "a", "--file", file, "--key", "k")).stdout).toBe("Published 4 events.\n");
    await until(() => s.seen.length === 4);
    expect(s.seen.map((event) => event.data)).toEqual(data);
  });

  it.concurrent("keeps every digit of a long whole number, however it is spelt", async () => {
    await using s = await scene();
    const lines = ["1800000000000000001", "1800000000000000002.0", "1.800000000000000003e18"].map(
      (id) => `{"id":${id}}`,
    );
    const args = ["publish", "a", "--key-field", "id", "--metadata", '{"by":9007199254740993}'];
    expect((await new Run(args, s.env).finish(lines.join("\n"))).code).toBe(0);
    await until(() => s.seen.length === 3);
    const ids = [1, 2, 3].map((last) => `180000000000000000${last}`);
    expect(s.seen.toSorted((a, b) => String(a.key).localeCompare(String(b.key)))).toMatchObject(
      ids.map((id) => ({ key: id, data: { id }, metadata: { by: "9007199254740993" } })),
    );
  });

  it.concurrent("says that a version in quotes is no number", async () => {
    await using s = await scene();
    const { code, stderr } = await s.run("publish", "a", '{"v":"1"}', "--version-field", "v");
    expect([code, stderr]).toEqual([
      2,
      'lanebus: The version at "v" must be a whole number with no quotes, not "1".\n',
    ]);
  });

  it.concurrent.each([
    ["is no JSON", "{oops}", "not JSON"],
    ["lacks its key", "{}", 'no string or number at "id"'],
    ["has an empty key", '{"id":""}', "non-empty"],
    ["is too large", JSON.stringify({ id: 1, text: "x".repeat(1_000_000) }), "maxEventSize"],
    ["is not UTF-8", Buffer.from('{"id":"é"}', "latin1"), "not UTF-8"],
    ["ends in CR alone", '{"id":1}\r{"id":2}', "CR alone"],
    ["begins indented JSON", "[", "jq -c"],
  ])("publishes nothing, and names the first bad line, if one %s", async (_, line, message) => {
    await using s = await scene();
    const input = Buffer.concat(['{"id":1}\n\n'.repeat(1500), line, "\nalso bad\n"].map((part) => Buffer.from(part)));
    const TMPDIR = mkdtempSync(join(folder, "spool"));
    const { code, stderr } = await new Run(["publish", "a", "--key-field", "id"], { ...s.env, TMPDIR }).finish(input);
    expect([code, stderr]).toEqual([2, expect.stringMatching(/^lanebus: Line 3001: .* Nothing was published\.\n$/)]);
    expect(stderr).toContain(message);
    expect([(await s.stored()).messages, readdirSync(TMPDIR)]).toEqual([0, []]);
  });

  it.concurrent("does not take a JSON array for one event", async () => {
    await using s = await scene();
    const result = await s.start("publish", "a").finish('[{"id":1},{"id":2}]\n');
    expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining("one JSON array") });
    expect((await s.start("publish", "a").finish("[1]\n[2]\n")).stdout).toBe("Published 2 events.\n");
  });

  it.concurrent("says exactly how far an interrupted publish got", async () => {
    await using s = await scene();
    await s.service.stop();
    const run = s.start("publish", "a", "--key", "k");
    const ended = run.finish(range(100_000).join("\n"));
    await until(async () => (await s.stored()).messages > 0);
    run.process.kill("SIGINT");
    const { code, stderr } = await ended;
    const { messages } = await s.stored();
    expect([code, stderr.replaceAll(/(?<=\d),(?=\d)/g, "")]).toEqual([
      130,
      `lanebus: Interrupted. Published ${messages} events, through line ${messages}.\n`,
    ]);
  });

  it.concurrent("never prints a control or bidi character, and its JSON still means the same", async () => {
    await using s = await scene(NASTY);
    const tails = await Promise.all([s.tail("--limit", "1"), s.tail("--limit", "1", "--json")]);
    await s.service.publish(defineEvent("a"), { [NASTY]: NASTY }, { key: NASTY, id: NASTY, metadata: { NASTY } });
    await s.untilDead(1);
    await until(async () => (await s.service.stats()).groups[0]?.parked.keys === 1);
    const [{ id }] = await s.service.deadLetters("g").list();
    const results = await Promise.all([
      s.run("dead", "show", "g", id, "--json"),
      s.run("dead", "show", "g", id),
      s.run("dead", "list", "g"),
      s.run("groups", "g"),
      ...tails.map((tail) => tail.ended),
    ]);
    for (const { stdout, stderr } of results) {
      expect(stdout, stderr).toContain("\\u009b2J\\u202eevil");
      expect(stdout).not.toMatch(UNSAFE);
      expect(stdout).not.toMatch(/^forged/m);
    }
    expect(JSON.parse(results[0].stdout)).toMatchObject({ event: { key: NASTY }, error: { message: NASTY } });
  });

  it.concurrent("shows an event that is nested too deeply to write again", async () => {
    await using s = await scene("no");
    const tails = await Promise.all([s.tail("--limit", "1"), s.tail("--limit", "1", "--json")]);
    const deep = "[".repeat(50_000) + "]".repeat(50_000);
    const metadata = JSON.stringify(`{"a":${deep}}`);
    const body = `{"specversion":"1.0","id":"e","type":"a","source":"x","metadata":${metadata},"data":${deep}}`;
    const subject = new Names(s.namespace).event("events", routeOf(0), undefined, "a");
    await withClient(server.url, (jsm) => jsm.jetstream().publish(subject, body));
    await s.untilDead(1);
    const results = await Promise.all([
      s.run("dead", "show", "g", "1", "--json"),
      s.run("dead", "show", "g", "1"),
      s.run("dead", "list", "g", "--json"),
      ...tails.map((tail) => tail.ended),
    ]);
    for (const result of results)
      expect(result).toMatchObject({ code: 0, stdout: expect.stringContaining("(nested too deeply to show)") });
  });

  it.concurrent("ends a tail quietly on Ctrl-C or a closed pipe, and leaves no consumer behind", async () => {
    await using s = await scene();
    await s.service.stop();
    const [interrupted, cut] = await Promise.all([s.tail(), s.tail()]);
    cut.process.stdout.destroy();
    await s.bus().publish(Keyed, { key: "k", n: 1 });
    await until(() => interrupted.stdout.includes('step.keyed  k  {"key":"k","n":1}'));
    interrupted.process.kill("SIGINT");
    for (const { ended } of [interrupted, cut])
      expect(await ended).toMatchObject({ code: 0, stderr: expect.stringMatching(/^Listening.*\n$/) });
    // What is left is the group's own queue.
    await until(async () => (await s.stored()).consumer_count === 1);
  });

  it.concurrent("pages dead letters, and says what it did not find", async () => {
    await using s = await scene("no", { parkKeys: false });
    await publishSteps(s.service, keysNamed(60), 10);
    await s.untilDead(600);
    const [page, rest, shown, dropped, unbound] = await Promise.all([
      s.run("dead", "list", "g"),
      s.run("dead", "list", "g", "--after", "50", "--all", "--json"),
      s.run("dead", "show", "g", "601"),
      s.run("dead", "drop", "nobody", "--all", "--yes"),
      s.run("unbind", "g", "a", "--yes"),
    ]);
    expect([page.stdout.split("\n").length, page.stderr]).toEqual([52, "There are more. Add --after 50, or --all.\n"]);
    expect(jsonLines(rest.stdout).map(({ id }) => Number(id))).toEqual(range(550, 51));
    expect([shown.code, dropped.code, unbound.code]).toEqual([3, 3, 3]);
    const [past, refused] = await Promise.all([s.run("dead", "list", "g", "--after", "600"), s.run("refused", "list")]);
    expect(past.stderr).toBe('Nothing comes after "600".\n');
    expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining("--store or LANEBUS_STORE_URL") });
    const partly = await s.run("dead", "drop", "g", "7", "999", "--yes");
    expect(partly).toMatchObject({ code: 3, stdout: 'Dropped 1 dead letter of group "g".\n' });
  });

  it.concurrent("says in its questions what is parked, and that a freed key waits for an instance", async () => {
    await using s = await scene("no");
    await Promise.all([publishSteps(s.service, keysNamed(21), 3), s.service.publish(defineEvent("unkeyed"), {})]);
    await s.untilDead(22);
    await until(async () => (await s.service.stats()).groups[0]?.parked.events === 42);
    const [letter] = await s.service.deadLetters("g").list({ key: "k3" });
    await s.service.stop();
    const [all, one, unkeyed, deletion, wipe, group, listed] = await Promise.all([
      s.run("dead", "drop", "g", "--all"),
      s.run("dead", "drop", "g", letter.id),
      s.run("dead", "drop", "g", "--type", "unkeyed"),
      s.run("delete-group", "g"),
      s.run("delete-namespace", s.namespace),
      s.run("groups", "g"),
      s.run("dead", "list", "g"),
    ]);
    expect(all.stderr).toMatch(/22 dead letters .* frees 21 parked keys, with 42 events behind them\./);
    expect(one.stderr).toContain("frees 1 parked key, with 2 events behind it.");
    expect(unkeyed.stderr).toContain("for good. To go ahead");
    for (const { stderr } of [deletion, wipe]) expect(stderr).toContain("42 unhandled events and 22 dead letters");
    expect(group.stdout.match(/^k\d+ /gm)).toHaveLength(20);
    expect(group.stdout).toContain("For the rest: lanebus dead list g --parked --all");
    expect(listed.stdout).toMatch(/ unkeyed +- +no +0 +1 /);
    expect((await s.run("dead", "replay", "g", "--parked")).stdout).toMatch(/^Replayed 21 .* frees 21 parked keys/);
    expect((await s.run("groups", "g")).stdout).toContain("21 parked keys with no letter left will go on when");
  });

  it.concurrent("destroys nothing without --yes, or a yes on a terminal", async () => {
    await using s = await scene("no", { parkKeys: false });
    await publishSteps(s.service, ["k"], 2);
    await s.untilDead(2);
    const dropAll = ["dead", "drop", "g", "--all"];
    const commands = [dropAll, ["unbind", "g", "*"], ["delete-group", "g"]];
    for (const result of await Promise.all(commands.map((command) => s.start(...command).finish("y\n")))) {
      expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining("add --yes") });
    }
    // Standard input only has to say that it is a terminal.
    const env = { ...s.env, NODE_OPTIONS: "--import=data:text/javascript,process.stdin.isTTY=true" };
    const answer = async (text: string) => {
      const { code, stderr } = await new Run(dropAll, env).finish(text);
      expect(stderr).toMatch(/^2 dead letters of group "g" .* Go ahead\? \[y\/N\] /);
      return code;
    };
    expect(await Promise.all([answer("\n"), answer("")])).toEqual([1, 1]);
    expect((await s.service.stats()).groups).toMatchObject([{ dead: 2, bindings: ["*"] }]);

    const asking = await new Run(dropAll, env).untilSays("Go ahead?");
    const letters = s.service.deadLetters("g");
    await letters.drop((await letters.list({ limit: 1 })).map(({ id }) => id));
    await publishSteps(s.service, ["late"], 2);
    await s.untilDead(3);
    expect(await asking.finish("y\n")).toMatchObject({ code: 0, stdout: 'Dropped 1 dead letter of group "g".\n' });
    expect((await letters.list()).map(({ event }) => event.key)).toEqual(["late", "late"]);
  });
});

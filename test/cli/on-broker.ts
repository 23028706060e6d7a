import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import {
  Keyed,
  keysNamed,
  publishSteps,
  Rig,
  range,
  type Step,
  statsOf,
  until,
} from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";
import { TcpProxy } from "../support/proxy.ts";
import { commandOn, jsonLines, Run } from "./run.ts";

const byKey = (a: Step, b: Step) => a.key.localeCompare(b.key);

/** What the command does on every broker. `contents` lists all that the broker holds. */
export function itServesOperators(url: () => string, contents: () => Promise<unknown>) {
  const scene = () => {
    const rig = new Rig(fromUrl(url()));
    return Object.assign(rig, commandOn(url(), rig.namespace));
  };
  const small = { partitions: 2 };

  it("says that a mistyped namespace is not there, and creates nothing", async () => {
    await using s = scene();
    const before = await contents();
    const commands = [["groups"], ["tail"], ["publish", "a", "1"], ["dead", "drop", "g", "--all", "--yes"]];
    commands.push(["ui", "--port", "0"]);
    for (const result of await Promise.all(commands.map((command) => s.run(...command)))) {
      expect(result).toEqual({ code: 3, stdout: "", stderr: expect.stringContaining(`no namespace "${s.namespace}"`) });
    }
    expect(await contents()).toEqual(before);
  });

  it.concurrent("publishes lines in their keys' order, and tails them while the group gets them all", async () => {
    await using s = scene();
    const seen: Step[] = [];
    await s.instance((bus) => bus.group("g").on(Keyed, (step) => seen.push(step)), small);
    const tail = await s.tail("step.*", "--json", "--key", "k1", "--limit", "20");
    const steps = range(20).flatMap((n) => keysNamed(10).map((key) => ({ key, n })));
    const input = steps.map((step) => JSON.stringify(step)).join("\n");
    const published = await s.start("publish", Keyed.type, "--key-field", "key").finish(input);
    expect(published).toEqual({ code: 0, stdout: "Published 200 events.\n", stderr: "" });
    const { code, stdout } = await tail.ended;
    expect([code, jsonLines(stdout).map(({ data }) => data.n)]).toEqual([0, range(20)]);
    await until(() => seen.length === 200);
    expect(seen.toSorted(byKey)).toEqual(steps.toSorted(byKey));
  });

  it.concurrent("tails through a dead link, and says so if it has missed events", async ({ onTestFinished, skip }) => {
    skip(url().startsWith("sqlite:"), "A file has no link");
    await using s = scene();
    await using proxy = await TcpProxy.to({ url: url(), port: Number(new URL(url()).port) });
    const bus = s.bus(small);
    await bus.setup();
    await bus.publish(Keyed, { key: "a", n: 0 });
    const tail = await commandOn(proxy.url, s.namespace).tail("--json");
    onTestFinished(() => void tail.process.kill("SIGKILL"));
    proxy.swallow({ newOnesToo: true });
    await bus.publish(Keyed, { key: "a", n: 1 });
    await tail.untilSays("Check that");
    // The tail polls its health on a timer, which is overdue by now however slowly its process runs.
    await sleep(600);
    proxy.cut();
    await tail.untilSays("The broker is back.");
    const retains = !url().startsWith("amqp");
    if (!retains) await tail.untilSays("It has missed what was published");
    await bus.publish(Keyed, { key: "a", n: 2 });
    await until(() => tail.stdout.includes('"n":2'));
    tail.process.kill("SIGINT");
    const { code, stdout, stderr } = await tail.ended;
    expect([code, jsonLines(stdout).map(({ data }) => data.n)]).toEqual([0, retains ? [1, 2] : [2]]);
    expect(stderr).not.toContain("lease");
  });

  it.concurrent("shows and lengthens the retention, and shortens it only when told to go ahead", async () => {
    await using s = scene();
    const bus = s.bus(small);
    await bus.setup();
    const shown = await s.run("retention");
    if (url().startsWith("amqp"))
      return expect([shown.code, shown.stderr]).toEqual([1, expect.stringMatching(/retention/)]);
    expect(shown.stdout).toBe(`Namespace "${s.namespace}" keeps settled events for 7d.\n`);
    expect((await s.run("retention", "forever", "--json")).stdout).toBe('{"retention":"forever"}\n');
    const [unasked, bare] = await Promise.all([s.run("retention", "36h"), s.run("retention", "30", "--yes")]);
    expect(unasked).toMatchObject({ code: 2, stderr: expect.stringMatching(/for ever.*for 36h deletes.*--yes/) });
    expect(bare).toMatchObject({ code: 2, stderr: expect.stringContaining("such as 30d") });
    expect(await bus.retention()).toBe(Infinity);
    expect((await s.run("retention", "36h", "--yes")).code).toBe(0);
    expect(await bus.retention()).toBe(36 * 3_600_000);
  });

  it.concurrent("lists, shows, replays and drops dead letters", async () => {
    await using s = scene();
    const seen: string[] = [];
    let broken = true;
    const handle = ({ key, n }: Step) => (broken ? Promise.reject(new PermanentError(`no ${n}`)) : seen.push(key + n));
    const bus = await s.instance((bus) => bus.group("g", { parkKeys: false }).on(Keyed, handle), small);
    await publishSteps(bus, ["a", "b"], 3);
    await until(async () => (await statsOf(bus, "g")).dead === 6);
    broken = false;
    const letters = jsonLines((await s.run("dead", "list", "g", "--key", "b", "--json")).stdout);
    expect(letters.map(({ event, error }) => [event.key, error.message])).toEqual(
      range(3, 1).map((n) => ["b", `no ${n}`]),
    );
    expect((await s.run("dead", "show", "g", letters[1].id)).stdout).toMatch(
      /Key +b\n.*PermanentError: no 2\n.*"n": 2/s,
    );
    expect((await s.run("dead", "drop", "g", "--error", "no 2", "--yes", "--json")).stdout).toBe(
      '{"group":"g","dropped":2,"freed":{"keys":0,"events":0}}\n',
    );
    expect((await s.run("dead", "replay", "g", letters[2].id)).stdout).toBe('Replayed 1 dead letter of group "g".\n');
    expect((await s.run("dead", "replay", "g", "--all")).stdout).toBe('Replayed 3 dead letters of group "g".\n');
    await until(() => seen.length === 4);
    expect([seen.sort(), (await statsOf(bus, "g")).dead]).toEqual([["a1", "a3", "b1", "b3"], 0]);
  });

  it.concurrent("shows parked keys and what waits behind them, and frees them", async () => {
    await using s = scene();
    const seen: Record<string, number[]> = { a: [], b: [] };
    let broken = true;
    const handle = ({ key, n }: Step) =>
      broken && n === 2 ? Promise.reject(new PermanentError("no stock")) : seen[key].push(n);
    const bus = await s.instance((bus) => bus.group("g").on(Keyed, handle), small);
    const parked = async () => (await bus.stats()).groups[0]?.parked;
    await Promise.all([publishSteps(bus, ["a"], 5), publishSteps(bus, ["b"], 3)]);
    await until(async () => (await parked())?.events === 4);
    broken = false;
    const [all, one, table, json, question] = await Promise.all([
      s.run("groups"),
      s.run("groups", "g"),
      s.run("dead", "list", "g"),
      s.run("dead", "list", "g", "--parked", "--key", "a", "--json"),
      s.run("dead", "drop", "g", "--all"),
    ]);
    expect(all.stdout).toMatch(/DEAD +PARKED +BEHIND .*\ng +\d+ +\S+ +2 +2 +4 /);
    expect(one.stdout).toMatch(/^Parked keys +2, with 4 events behind$/m);
    expect(one.stdout).toMatch(/^a +step\.keyed +\d+s +3 +\S+ +.*no stock$/m);
    expect(table.stdout).toMatch(/ step\.keyed +b +yes +1 +1 +.*no stock$/m);
    expect(question.stderr).toContain("frees 2 parked keys, with 4 events behind them.");
    const letters = jsonLines(json.stdout);
    expect(letters).toMatchObject([{ event: { key: "a" }, parked: true, behind: 3 }]);
    expect((await s.run("dead", "show", "g", letters[0].id)).stdout).toMatch(/^Parked +yes, with 3 events behind it/m);
    expect((await s.run("dead", "replay", "g", letters[0].id)).stdout).toContain(
      'Replayed 1 dead letter of group "g". That frees 1 parked key, with 3 events behind it',
    );
    const dropped = await s.run("dead", "drop", "g", "--key", "b", "--yes", "--json");
    expect(JSON.parse(dropped.stdout)).toEqual({ group: "g", dropped: 1, freed: { keys: 1, events: 1 } });
    await until(async () => seen.a.length + seen.b.length === 7 && (await parked())?.keys === 0);
    expect(seen).toEqual({ a: [1, 2, 3, 4, 5], b: [1, 3] });
  });

  it.concurrent("serves the dashboard behind a token, which tails, lists and replays", async ({ onTestFinished }) => {
    await using s = scene();
    const seen: Step[] = [];
    let broken = true;
    const handle = (step: Step) => (broken ? Promise.reject(new PermanentError("no stock")) : seen.push(step));
    const bus = await s.instance((bus) => bus.group("g").on(Keyed, handle), small);
    const token = "0123456789abcdef";
    const ui = new Run(["ui", "--port", "0", "--json"], { ...s.env, LANEBUS_UI_TOKEN: token });
    onTestFinished(() => void ui.process.kill("SIGKILL"));
    await until(
      () => ui.stdout.endsWith("\n"),
      () => ui.stderr,
    );
    const page = new URL(JSON.parse(ui.stdout).url);
    const headers = { authorization: `Bearer ${token}`, origin: page.origin };
    const call = (query: string, method = "GET") => fetch(`${page}?api=${query}`, { method, headers });
    const read = async (query: string, method?: string) => (await call(query, method)).json();
    expect((await fetch(page)).status).toBe(401);

    const tail = (await call("tail")).body?.pipeThrough(new TextDecoderStream()).getReader();
    await publishSteps(bus, ["t1"], 1);
    await until(async () => (await tail?.read())?.value?.includes('"key":"t1"'));
    await until(async () => (await read("state")).groups[0].dead === 1);
    expect((await read("state")).title).toBe(s.namespace);
    const [{ id }] = (await read("letters&group=g&error=stock")).letters;
    const letter = new URLSearchParams({ group: "g", id });
    expect((await read(`letter&${letter}`)).event.key).toBe("t1");
    broken = false;
    expect(await read(`replay&${letter}`, "POST")).toEqual({ count: 1, parked: { keys: 1, events: 0 } });
    await until(() => seen.length === 1);
    ui.process.kill("SIGINT");
    expect(await ui.ended).toMatchObject({ code: 0, stderr: "" });
  });

  it.concurrent("deletes a namespace that is named, confirmed and not in use", async () => {
    await using s = scene();
    const bus = await s.instance((bus) => bus.group("g").on(Keyed, () => {}), small);
    const remove = ["delete-namespace", s.namespace];
    const [unnamed, unasked, inUse] = await Promise.all([
      s.run("delete-namespace", "--yes"),
      s.run(...remove),
      s.run(...remove, "--yes"),
    ]);
    expect(unnamed).toMatchObject({ code: 2, stderr: expect.stringContaining("missing required argument") });
    expect(unasked).toMatchObject({ code: 2, stderr: expect.stringMatching(/1 group.*1 running instance.*--yes/) });
    expect(inUse).toMatchObject({ code: 1, stderr: expect.stringContaining('running instances of group "g"') });
    await bus.stop();
    const deleted = await s.run(...remove, "--yes", "--json", "--namespace", "another");
    expect(deleted).toEqual({ code: 0, stdout: `{"deleted":"${s.namespace}"}\n`, stderr: "" });
    expect((await s.run(...remove, "--yes")).code).toBe(3);
  });

  it.concurrent("shows a group and its stuck key, unbinds it and deletes it", async () => {
    await using s = scene();
    const fail = () => Promise.reject(new Error("the database is down"));
    const bus = await s.instance(
      (bus) =>
        bus
          .group("g", { retry: { delay: 3_600_000 } })
          .on(Keyed, fail)
          .on("other.*", fail),
      { ...small, service: "orders" },
    );
    await publishSteps(bus, ["t1"], 3);
    await until(async () => {
      const [group] = (await bus.stats()).groups;
      const [report] = group?.reports ?? [];
      return report?.stuck[0]?.behind === 2 && report.partitions.length === 2 && group?.backlog === 3;
    });
    // The command's own clock is a day ahead of the broker's.
    const skew = "const{now}=Date;Date.now=()=>now()+864e5";
    const skewed = (...args: string[]) =>
      new Run(args, { ...s.env, NODE_OPTIONS: `--import=data:text/javascript,${encodeURIComponent(skew)}` }).finish();
    const [all, one, key] = await Promise.all([s.run("groups"), skewed("groups", "g"), skewed("key", "t1")]);
    expect(key.stdout).toMatch(
      /^Group +g\nState +Retrying\nWhy +step\.keyed has had 1 failed attempt in \d+s, and the next is in \d+m: the database is down\nEvents +2 events behind it.*\nInstance +orders · /,
    );
    expect(all.stdout).toMatch(
      /^GROUP +BACKLOG +AGE +DEAD +PARKED +BEHIND +STUCK +INSTANCES +BINDINGS\ng +3 +\d+s +0 +0 +0 +1 +1 +other\.\*, step\.keyed\n$/,
    );
    expect(one.stdout).toMatch(new RegExp(`^\\S+ +orders +\\S+ +${process.pid} +0 +0 +1 +closed +0-1$`, "m"));
    expect(one.stdout).toMatch(/^t1 +step\.keyed +\S+ +\d+s +2 +1 failed, next in \d+m: the database is down$/m);
    expect((await s.run("unbind", "g", "other.*", "--yes")).code).toBe(0);
    expect((await bus.stats()).groups[0]?.bindings).toEqual([Keyed.type]);
    expect((await s.run("delete-group", "g", "--yes")).code).toBe(0);
    expect((await bus.stats()).groups).toEqual([]);
  });
}

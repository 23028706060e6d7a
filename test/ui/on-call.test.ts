import type { BrowserContextOptions, Locator, Page } from "playwright-core";
import { afterAll, beforeAll, expect, it, type TestContext } from "vitest";
import { range, until } from "../../src/testing/conformance/rig.ts";
import { commandOn } from "../cli/run.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { chromiumPath } from "./chromium.ts";
import { click, follow, rows, see, useBrowser } from "./pages.ts";
import { BIDI_KEY, LONG_NAME, LONG_TYPES, openShop } from "./shop.ts";

const PHONE = { viewport: { width: 360, height: 700 }, hasTouch: true };

/** Whether nothing covers its middle, and that is on the screen. */
function isInSight(element: Locator) {
  return element.evaluate((element) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  });
}

/** Has the page read its figures now, as it does when its tab is shown. */
const poll = (page: Page) => page.evaluate(() => document.dispatchEvent(new Event("visibilitychange")));
const names = (page: Page) => page.locator("tbody td:first-child").allInnerTexts();

describeWith("chromium", chromiumPath, "the dashboard on call", () => {
  describeWith("nats-server", natsServerPath, "on NATS, with instances in other processes", () => {
    const open = useBrowser();
    let shop: Awaited<ReturnType<typeof openShop>>;
    beforeAll(async () => {
      shop = await openShop();
    });
    afterAll(() => shop?.close());
    const show = (test: TestContext, view: string, options?: BrowserContextOptions) =>
      open(`${shop.url}#/${view}`, options, test.onTestFinished);

    it.concurrent("finds a key in every group, as the command does, and gives each group's oldest event", async (test) => {
      const printed = commandOn(shop.brokerUrl, "default").run("key", "t7");
      const page = await show(test, "overview");
      const row = (name: string) => page.getByRole("row").filter({ hasText: name });
      expect(await row("emails").locator("[data-label=Oldest]").innerText()).toMatch(/^\d+ (s|min)$/);
      await page.getByLabel("Find a key").fill("t7");
      await page.keyboard.press("Enter");
      const findings = {
        billing: /Running.*2 events behind it.*shop · \S+ · pid \d+/s,
        emails: /In the backlog.*No instance has its partition.*3 events waiting/s,
        orders: /Parked.*2 events behind it.*card declined/s,
        [LONG_NAME]: /Retrying.*1 failed attempt.*row is locked.*2 events behind it/s,
      };
      const sections = (await printed).stdout.split(/^Group +/m);
      for (const [name, finding] of Object.entries(findings)) {
        expect(await page.getByRole("region", { name }).innerText()).toMatch(finding);
        expect(sections.find((text) => text.startsWith(name))).toMatch(finding);
      }
      await see(page, "Nothing of it waits in: refunds.");
      expect(await page.title()).toBe("Key: t7 · production · lanebus");
      await page.goto(`${shop.url}#/key?key=T7`);
      await see(page, "Nothing was found of this key");
    });

    it.concurrent("lists only the tail's new filter, and holds still under a finger or an open event", async (test) => {
      const page = await show(test, "tail", PHONE);
      await see(page, "Waiting for events");
      await shop.publish("noise.made", "n");
      await page.getByRole("button", { name: "noise.made" }).hover();
      // From the frame in which the filter changes, whatever is held or on its way.
      const strays = page.evaluate(
        () =>
          new Promise((resolve) => {
            new MutationObserver(() => resolve(document.body.textContent.includes("noise.made"))).observe(
              document.querySelector("main"),
              { subtree: true, childList: true },
            );
            location.assign("#/tail?pattern=venue.updated");
          }),
      );
      expect(await strays).toBe(false);
      await page.mouse.move(0, 0);
      await see(page, "Waiting for events");
      const publish = async (key: string, total: number) => {
        await Promise.all([shop.publish("noise.made", "n"), shop.publish("venue.updated", key)]);
        await see(page, new RegExp(`^${total} events?$`));
      };
      await publish("v1", 1);
      await page.getByRole("button", { name: "venue.updated" }).tap();
      await publish("v2", 2);
      await page.getByRole("button", { name: "Close" }).tap();
      await publish("v3", 3);
      expect(await page.locator("tbody tr").count()).toBe(1);
      await page.getByRole("button", { name: "Show newer events" }).tap();
      await rows(page, 3);
      await click(page.locator("tbody tr").first(), "venue.updated");
      await page.mouse.move(0, 0);
      await publish("v4", 4);
      expect(await page.locator("tbody tr").count()).toBe(3);
    });

    it.concurrent("keeps searches, sorting and pages in the address, and answers for what was typed", async (test) => {
      const page = await show(test, "overview", PHONE);
      await page.getByLabel("Filter groups").pressSequentially("ill");
      await rows(page, 1);
      await page.getByLabel("Filter groups").fill("s");
      await page.getByLabel("Sort groups").selectOption("dead");
      await follow(page, "Routing");
      const hearers = async (search: string) => {
        await page.getByLabel("Find a type or group").fill(search);
        await until(async () => (await page.title()).startsWith(`Routing: ${search} ·`));
        return page.getByRole("list", { name: "Groups" }).locator(".name").allTextContents();
      };
      expect(await hearers("Ticket.Updated")).toEqual([]);
      expect(await hearers("ticket updated")).toEqual([]);
      await see(page, "is no type, pattern or group");
      expect(await hearers("ticket.update")).toEqual(["billing"]);
      await page.reload();
      await page.getByRole("link", { name: "ticket.updated", exact: true }).click();
      await see(page, "emails");
      await page.goBack();
      await page.goBack();
      await rows(page, 4);
      expect(await names(page)).toEqual(["refunds", "orders", "emails", LONG_NAME]);

      await follow(page, "Dead letters");
      await click(page, "Newer");
      await page.reload();
      await see(page, "Page 2");
      expect(await page.title()).toBe("Dead letters: refunds · production · lanebus");
      await page.goto(`${shop.url}#/stuck?group=nope`);
      await see(page, `There is no group "nope"`);
      await page.goto(`${shop.url}#/nope`);
      await see(page, "There is no such view");
    });

    it.concurrent("keeps the list of letters true, and says when a replay finds its letter gone", async (test) => {
      const page = await show(test, "dead?group=refunds&key=swap");
      const letters = shop.bus.deadLetters("refunds");
      await see(page, "No dead letter matches");
      await shop.publish(LONG_TYPES[0], "swap");
      await until(() => letters.count({ key: "swap" }));
      await poll(page);
      await click(page, LONG_TYPES[0]);
      await see(page.getByRole("dialog"), "Stack trace");
      await Promise.all([letters.drop({ key: "swap", type: LONG_TYPES[0] }), shop.publish(LONG_TYPES[1], "swap")]);
      await see(page.locator("tbody"), LONG_TYPES[1]);
      await click(page.getByRole("dialog"), "Replay");
      await see(page.locator(".notice.warn"), "Nothing was replayed.");
    });

    it.concurrent("shows a failed replay and lost contact wherever a phone is scrolled, until contact is back", async (test) => {
      const page = await show(test, "dead?group=refunds", PHONE);
      await rows(page, 50);
      await page.getByLabel("Select letter").nth(40).check();
      await page.locator("tbody button").nth(41).click();
      const drawer = page.getByRole("dialog");
      await see(drawer, "Stack trace");
      await page.route(/api=replay/, (route) => route.abort());
      await click(drawer, "Replay");
      await see(drawer, "The replay failed at");
      expect(await isInSight(drawer.getByText("The replay failed at"))).toBe(true);
      await click(drawer, "Close");
      expect(await isInSight(page.getByText("The replay failed at"))).toBe(true);
      await page.route(/api=state/, (route) => route.abort());
      await poll(page);
      expect(await isInSight(page.getByText("Showing what was read at"))).toBe(true);
      expect(await page.evaluate(() => scrollY)).toBeGreaterThan(1000);
      await page.unroute(/api=state/);
      await poll(page);
      await see(page, "Contact is back");

      await page.route(/api=letters/, (route) => route.abort());
      await page.evaluate(() => location.assign(`${location.hash}&error=declined`));
      await see(page, "Cannot list the dead letters");
      await page.unrouteAll();
      await poll(page);
      await rows(page, 50);
      expect(await page.getByText("is not answering").count()).toBe(0);
    });

    it.concurrent("copies, and keeps the stack and the focus within the keyboard's reach", async (test) => {
      const options = { viewport: { width: 1280, height: 500 }, permissions: ["clipboard-read", "clipboard-write"] };
      const page = await show(test, "dead?group=refunds", options);
      await rows(page, 50);
      await page.locator("tbody button").nth(30).focus();
      for (const _ of range(24)) {
        await page.keyboard.press("Shift+Tab");
        const isClear = () =>
          document.activeElement.getBoundingClientRect().top >=
          document.querySelector(".top").getBoundingClientRect().bottom;
        expect(await page.evaluate(isClear)).toBe(true);
      }
      await page.goto(`${shop.url}#/key?key=r10`);
      await page.getByRole("region", { name: "refunds" }).getByRole("button").press("Enter");
      const body = page.getByRole("dialog").locator(".body");
      await see(body, "2999");
      await page.keyboard.press("PageDown");
      await until(() => body.evaluate(({ scrollTop }) => scrollTop > 0));
      expect(await body.evaluate(({ scrollHeight }) => scrollHeight)).toBeLessThan(1500);
      const clipboard = () => page.evaluate(() => navigator.clipboard.readText());
      await click(body, "Copy data");
      await see(body, "Copied");
      expect(JSON.parse(await clipboard())).toEqual({ lines: range(3000) });
      // As on plain HTTP.
      await page.evaluate(() => Object.assign(navigator.clipboard, { writeText: undefined }));
      await click(body, "Copy stack trace");
      await until(async () => /^PermanentError: card declined\n +at /.test(await clipboard()));
    });

    it.concurrent("names a stuck key's instance, and fits long names and odd keys at every width", async (test) => {
      const page = await show(test, `stuck?group=${LONG_NAME}`);
      await rows(page, 10);
      const text = await page.locator("tbody").innerText();
      expect(new Set(text.match(/shop · \S+ · pid \d+ · \S+/g)).size).toBe(3);
      expect(text).toContain("t\\u202e321-cba");
      await page.getByRole("link", { name: "321-cba" }).click();
      await see(page, "row is locked");
      expect(new URLSearchParams(page.url().split("?")[1]).get("key")).toBe(BIDI_KEY);
      expect((await page.locator("body").innerText()) + (await page.title())).not.toMatch(/\p{Bidi_Control}/u);

      const views = {
        overview: "Consuming",
        stuck: "row is locked",
        [`group?name=${LONG_NAME}`]: "Hears",
        "dead?group=refunds": "card declined",
        "key?key=t7": "In the backlog",
        routing: "rejected",
      };
      for (const [view, text] of Object.entries(views)) {
        await page.goto(`${shop.url}#/${view}`);
        await see(page, text);
        for (const width of [360, 900, 1000, 1280]) {
          await page.setViewportSize({ width, height: 700 });
          const cutOff = await page.evaluate(() =>
            [...document.querySelectorAll("nav a, td:not(.wide), select, .ends > :last-child")]
              .filter(
                (each) => each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 12,
              )
              .map(({ textContent }) => textContent),
          );
          expect(cutOff, `${view} at ${width}`).toEqual([]);
        }
      }
    });
  });
});

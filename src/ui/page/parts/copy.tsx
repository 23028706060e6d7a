import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { Icon } from "./icon.tsx";

const NEWS_TIME = 2000;

/** Plain HTTP has no `navigator.clipboard`. */
function copyByCommand(text: string): boolean {
  const supply = (event: ClipboardEvent): void => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return isCopied;
}

async function copy(text: string): Promise<boolean> {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyByCommand(text);
  }
}

export function Copy({ what, text }: { what: string; text: string }): VNode {
  const [news, setNews] = useState<string | undefined>(undefined);
  useEffect(() => {
    const timer = news === undefined ? undefined : setTimeout(() => setNews(undefined), NEWS_TIME);
    return () => clearTimeout(timer);
  }, [news]);
  const onClick = async (): Promise<void> => setNews((await copy(text)) ? "Copied" : "Not copied");
  return (
    <button type="button" class="quiet copy" aria-label={`Copy ${what.toLowerCase()}`} onClick={onClick}>
      <Icon name={news === "Copied" ? "check" : "copy"} />
      <span role="status">{news ?? "Copy"}</span>
    </button>
  );
}

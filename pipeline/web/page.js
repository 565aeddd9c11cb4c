"use strict";
window.stagewise = {
  // By a field's id, its option's help. The server fills this in.
  help: {},

  // Brings the first of these elements that has any text into view.
  reveal(ids) {
    setTimeout(() => {
      const filled = ids.map((id) => document.querySelector(`#${id} .prose`)).find((each) => each?.innerText);
      const top = filled?.getBoundingClientRect().top;
      if (top < 0 || top > window.innerHeight - 120) {
        window.scrollBy({ top: top - 80, behavior: "smooth" });
      }
    }, 100);
  },
};

document.addEventListener("mouseover", (event) => {
  const field = event.target.closest?.(".block[id]");
  if (field && field.id in stagewise.help) field.title = stagewise.help[field.id];
});

// Gradio shows a lost login or server as a bare "Error". The banner says what happened, and what to do.
(() => {
  const plainFetch = window.fetch.bind(window);

  function showBanner(text, action) {
    document.getElementById("lost")?.remove();
    const banner = Object.assign(document.createElement("div"), { id: "lost", role: "alert" });
    const button = Object.assign(document.createElement("button"), { textContent: action });
    button.onclick = () => location.reload();
    banner.append(text, " ", button);
    document.body.append(banner);
  }

  async function checkServer(api) {
    try {
      const [login, app] = await Promise.all([plainFetch(`${api}login_check`), plainFetch(`${api}app_id`)]);
      if (login.status === 401) {
        showBanner("You are signed out, or the server was restarted.", "Sign in again");
      } else if ((await app.json()).app_id !== window.gradio_config.app_id) {
        showBanner("The server was restarted. Your earlier results are in the store.", "Reload the page");
      } else {
        document.getElementById("lost")?.remove();
      }
    } catch {
      showBanner("The server does not answer. Start it again with: stagewise ui", "Reload the page");
    }
  }

  window.fetch = (resource, ...rest) => {
    const asked = String(resource.url ?? resource).match(/^(.*\/gradio_api\/)(queue\/join|upload)/);
    if (asked) checkServer(asked[1]);
    return plainFetch(resource, ...rest);
  };
})();

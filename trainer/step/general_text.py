"""Ordinary English on no task's subject. A model that predicts it worse has forgotten something."""

SENTENCES = """\
The river rises in the northern hills and flows south for about two hundred miles before it reaches the sea.
To make the soup, fry the onions in a little oil, add the carrots and the stock, and let it simmer for half an hour.
The committee met on Tuesday to discuss the budget, but it could not agree on how much to spend on new roads.
When water is heated, its molecules move faster, until some of them escape from the surface as vapour.
She locked the door behind her, put the key in her pocket and walked down the street to the station.
If the printer does not respond, check that the cable is connected and then restart the computer.
In the nineteenth century, many families left the countryside to look for work in the factories of the cities.
The bank said that prices had risen more slowly than expected, and that interest rates would stay where they were.
"Have you seen my glasses?" he asked. "I left them on the kitchen table this morning, and now they are gone."
Most birds build their nests in spring, and both parents feed the young until they are able to fly.
The tenant shall pay the rent on the first day of each month, and shall keep the property in good repair.
Patients with a high fever should drink plenty of fluids, and see a doctor if it lasts for more than three days.
The home team scored twice in the second half, but lost the match after a penalty in the last minute.
A triangle has three sides, and the sum of its angles is always equal to one hundred and eighty degrees.
Heavy rain is expected across the west of the country tonight, with strong winds along the coast.
Thank you for your letter. I am sorry that I did not reply sooner, but I have been away on business since March.
""".splitlines()  # noqa: E501
